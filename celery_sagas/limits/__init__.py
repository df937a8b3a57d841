"""What is stored of each limit and its shares, and ``sagas.limits``."""
