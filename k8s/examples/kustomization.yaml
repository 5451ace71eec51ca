# docs/kubernetes.md lists the Secrets that these resources require.
resources: [rbac, mlflow, nightly, serving]
images:
  - {name: chronorec, newName: registry.example.com/chronorec, newTag: cpu}
  - {name: chronorec-mlflow, newName: registry.example.com/chronorec, newTag: mlflow}
patches:
  - target: {kind: Deployment|StatefulSet}
    patch: |-
      - {op: add, path: /spec/template/spec/automountServiceAccountToken, value: false}
      - {op: add, path: /spec/template/spec/enableServiceLinks, value: false}
