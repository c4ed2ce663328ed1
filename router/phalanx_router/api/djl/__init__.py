"""DJL Serving with its LMI handlers, and the routes that SageMaker calls."""
