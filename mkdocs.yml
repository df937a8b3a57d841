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
  - Workflows:
      - Write a workflow: workflows.md
      - Start, watch and get the result: handles.md
      - Call tasks: calls.md
      - Run short tasks inline: inline.md
      - Undo: undo.md
      - When a workflow fails or is aborted: workflow-endings.md
      - Use one in a chain, a chord or beat: workflow-signatures.md
      - Test: testing.md
      - Change a workflow: changing-workflows.md
      - Repair a workflow: repairing-workflows.md
      - Recipes: recipes.md
  - Move from Celery:
      - Chains: moving-chains.md
      - Chords and groups: moving-chords.md
      - Pollers that use self.retry: moving-pollers.md
      - AsyncResult: moving-results.md
      - Countdowns, beat and NServiceBus: moving.md
  - Set up:
      - Django: django.md
      - Flask: flask.md
      - FastAPI and async code: fastapi.md
      - Plain Celery: plain-celery.md
  - Guides:
      - Celery tasks:
          - Enqueue tasks: tasks.md
          - Schedule and repeat: schedules.md
          - Unique and debounced tasks: unique.md
          - Rate limits: rate-limits.md
          - Tenants and other context: context.md
      - Saga classes and messages:
          - Saga classes: sagas.md
          - Timeouts: timeouts.md
          - Ask, find and order: asking.md
          - Several services: services.md
          - Failures: failures.md
  - Operate:
      - Deploying: deploying.md
      - Upgrading: upgrading.md
      - Brokers, quorum queues and SQS: brokers.md
      - Journal and repairs: operating.md
      - Erase personal data: erasing.md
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
