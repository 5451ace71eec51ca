apiVersion: apps/v1
kind: Deployment
metadata: {name: chronorec-serve}
spec:
  replicas: 2
  selector: {matchLabels: {app: chronorec-serve}}
  template:
    metadata: {labels: {app: chronorec-serve}}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: serve
          image: chronorec
          args: [serve, "models:/shop@champion", --host=0.0.0.0, --port=8000]
          env:
            - {name: HOME, value: /tmp}
            - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
            - {name: CHRONOREC_TOKEN, valueFrom: {secretKeyRef: {name: chronorec-serve, key: token}}}
          ports: [{name: http, containerPort: 8000}]
          startupProbe: {httpGet: {path: /health, port: http}, periodSeconds: 5, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /health, port: http}}
          readinessProbe: {httpGet: {path: /ready, port: http}}
          lifecycle: {preStop: {sleep: {seconds: 5}}}
          # During a reload, two models are in memory.
          resources: {requests: {cpu: "2", memory: 4Gi}}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts: [{name: scratch, mountPath: /tmp}]
      volumes: [{name: scratch, emptyDir: {}}]
---
apiVersion: v1
kind: Service
metadata: {name: chronorec-serve}
spec: {selector: {app: chronorec-serve}, ports: [{port: 80, targetPort: http}]}
