"""What users write against: messages, sagas, the context, errors and settings."""
