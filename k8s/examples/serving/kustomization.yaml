resources: [serving.yaml]
