# The PyTorch example on four pods, with its checkpoints in S3. Set the image and the
# bucket, and create the secret "s3" with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
# AWS_REGION.
#
# When one pod dies the others fail at their next step, and the Job replaces them all.
# The new pods agree on a launch ID over torch.distributed, since a Job provides none.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  backoffLimit: 40
  # Start a replacement only when the old pod has finished its last checkpoint.
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
      - action: Ignore
        onExitCodes:
          operator: In
          values: [75] # saved and stopped on request
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      terminationGracePeriodSeconds: 300
      containers:
        - name: trainer
          image: ckpt-example
          imagePullPolicy: IfNotPresent
          command: [python, /app/train.py, --root=s3://my-bucket/runs/exp1, --steps=100000]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: WORLD_SIZE
              value: "4" # as completions
            - name: MASTER_ADDR
              value: train-0.train
            - name: MASTER_PORT
              value: "29500"
          envFrom:
            - secretRef:
                name: s3
          resources:
            requests:
              cpu: "1"
              memory: 2Gi
          # Checkpoints pass through the working directory.
          workingDir: /scratch
          volumeMounts:
            - name: scratch
              mountPath: /scratch
      volumes:
        - name: scratch
          emptyDir: {}
