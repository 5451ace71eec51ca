apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: chronorec}
spec: {accessModes: [ReadWriteMany], resources: {requests: {storage: 200Gi}}}
---
# Every step is idempotent, so a retry resumes where the last pod stopped.
apiVersion: batch/v1
kind: CronJob
metadata: {name: chronorec-nightly}
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      podFailurePolicy:
        rules:
          - {action: Ignore, onPodConditions: [{type: DisruptionTarget, status: "True"}]}
          - {action: FailJob, onExitCodes: {operator: In, values: [2]}}
      template:
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          terminationGracePeriodSeconds: 120
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
          containers:
            - name: nightly
              image: chronorec
              command: [bash, -euc]
              args:
                - |
                  trap 'kill $!; wait; exit 130' TERM
                  step() { chronorec "$@" & wait $!; }
                  cd "$DATA"
                  step prepare "$LOGS" --out dataset --append
                  step train dataset --out "runs/$JOB" --final-fit ${WARM_START:+$(cat last-run 2>/dev/null)}
                  step promote "runs/$JOB" --name "$MODEL"
                  echo "--warm-start=runs/$JOB" >last-run.new && mv last-run.new last-run
              env:
                - {name: DATA, value: /data}
                - {name: LOGS, value: /data/incoming}
                - {name: MODEL, value: shop}
                - {name: WARM_START, value: "yes"}
                - {name: MLFLOW_TRACKING_URI, value: "http://mlflow:5000"}
                - name: JOB
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-name']"}}
              resources: {requests: {cpu: "4", memory: 16Gi}}
              securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
              volumeMounts: [{name: data, mountPath: /data}]
          volumes: [{name: data, persistentVolumeClaim: {claimName: chronorec}}]
