# Prometheus alert rules for celery-sagas. Scrape each console as the job "celery-sagas".
groups:
  - name: celery-sagas
    rules:
      - alert: SagasMetricsDown
        expr: up{job="celery-sagas"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} gives no metrics"
          description: The console is down, or cannot reach the sagas' database.
      - alert: SagasMessagesWaiting
        expr: max by (endpoint) (celery_sagas_oldest_unhandled_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A message for {{ $labels.endpoint }} has waited {{ $value | humanizeDuration }}"
          description: Check that a worker serves the endpoint's queue. Run `sagas status`.
      - alert: SagasTimeoutsLate
        expr: max by (endpoint) (celery_sagas_timeout_lateness_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "A timeout of {{ $labels.endpoint }} is {{ $value | humanizeDuration }} late"
          description: No worker runs, or an older message of its saga is being retried.
      - alert: SagasOutboxWaiting
        expr: max by (endpoint) (celery_sagas_oldest_unsent_seconds) > 300
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.endpoint }} has had something to publish for {{ $value | humanizeDuration }}"
          description: Check the broker, and that a worker runs.
      - alert: SagasMessagesFailed
        expr: max by (endpoint) (celery_sagas_failed_messages) > 0
        labels: {severity: warning}
        annotations:
          summary: "The failed list of {{ $labels.endpoint }} holds {{ $value }}"
          description: Run `sagas failed list`, fix the cause, and retry or discard each entry.
      - alert: SagasMonitorUnwell
        expr: celery_sagas_monitor_problems > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The monitor at {{ $labels.instance }} cannot read reports or send operations"
          description: Its overview page gives the cause.
