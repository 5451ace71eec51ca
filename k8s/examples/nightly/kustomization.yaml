resources: [nightly.yaml]
