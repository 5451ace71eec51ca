resources: [mlflow.yaml]
