from django.db import models


class Entry(models.Model):
    text = models.CharField(max_length=100, unique=True)


class Label(models.Model):
    entry = models.ForeignKey(Entry, models.CASCADE)
