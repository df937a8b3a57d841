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
  - Tutorial:
      - An overdue invoice: tutorial.md
      - Recipes: recipes.md
  - Tasks:
      - Set up:
          - Django: django.md
          - Flask: flask.md
          - FastAPI and async code: fastapi.md
          - Plain Celery: plain-celery.md
          - Moving in: moving.md
      - Build:
          - Workflows: workflows.md
          - Start, watch and get the result: handles.md
          - How a workflow ends: workflow-endings.md
          - Changing a workflow: changing-workflows.md
          - Repairing a workflow: repairing-workflows.md
          - Saga classes: sagas.md
          - Timeouts: timeouts.md
          - Enqueue and schedule: tasks.md
          - Calls: calls.md
          - Undo: undo.md
          - Tenants and other context: context.md
          - Rate limits: rate-limits.md
          - Ask, find and order: asking.md
          - Several services: services.md
          - Failures: failures.md
          - Testing: testing.md
      - Operate:
          - Deploying: deploying.md
          - Upgrading: upgrading.md
          - Quorum queues and SQS: brokers.md
          - Journal and repairs: operating.md
          - Runbook: runbook.md
          - Console: console.md
          - Monitor: monitor.md
          - Sentry, Flower and metrics: monitoring.md
          - Tracing and logs: tracing.md
  - Explanation:
      - Guarantees: guarantees.md
      - The fault campaign: chaos.md
      - Architecture: architecture.md
      - Performance: performance.md
  - Reference:
      - API and settings: reference.md
      - Command line: command-line.md
      - What is supported: supported.md
      - Celery's settings: celery-settings.md
      - Values: values.md
      - Size limits: limits.md
      - Protocol: protocol.md
