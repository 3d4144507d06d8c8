# A TFJob of four workers. Kubeflow gives each pod its TF_CONFIG.
#
#   kubectl create secret generic shoal --from-literal=key="$(openssl rand -hex 32)"
#   kubectl apply -f examples/kubeflow.yaml
#
# Put in your own image, which holds Shoal and the script, and your own volume claim.
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  name: shoal
spec:
  runPolicy:
    backoffLimit: 20
  tfReplicaSpecs:
    Worker:
      replicas: 4
      # When one worker is lost the others exit with 1, which the ExitCode policy would take as final.
      restartPolicy: OnFailure
      template:
        spec:
          # The time that a pre-empted job has for its checkpoint.
          terminationGracePeriodSeconds: 120
          containers:
            - name: tensorflow # A TFJob requires this name.
              image: your-image
              command: [python, examples/train.py, /checkpoints/run]
              env:
                - name: SHOAL_KEY
                  valueFrom:
                    secretKeyRef: { name: shoal, key: key }
                - { name: PYTHONHASHSEED, value: "0" }
              resources:
                limits: { nvidia.com/gpu: 1 }
              volumeMounts:
                - { name: checkpoints, mountPath: /checkpoints }
          volumes:
            - name: checkpoints
              persistentVolumeClaim: { claimName: your-claim }
