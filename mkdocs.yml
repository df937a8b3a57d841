site_name: celery-sagas
strict: true
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Set up:
      - Django: django.md
      - Flask: flask.md
      - FastAPI and async code: fastapi.md
      - Plain Celery: plain-celery.md
      - Moving in: moving.md
  - Build:
      - Sagas: sagas.md
      - Timeouts: timeouts.md
      - Tasks: tasks.md
      - Calls and undo: calls.md
      - Values: values.md
      - Several services: services.md
      - Failures: failures.md
      - Testing: testing.md
  - Operate:
      - Deploying: deploying.md
      - Quorum queues and SQS: brokers.md
      - Runbook: runbook.md
      - Command line: command-line.md
      - Console: console.md
      - Monitor: monitor.md
      - Sentry, Flower and metrics: monitoring.md
      - Tracing and logs: tracing.md
  - Look up:
      - Reference: reference.md
      - What is supported: supported.md
      - Celery's settings: celery-settings.md
      - Limits: limits.md
      - Protocol: protocol.md
      - Guarantees: guarantees.md
      - The fault campaign: chaos.md
      - Architecture: architecture.md
      - Performance: performance.md
