# The PyTorch example on two pods of eight GPUs, with its checkpoints in S3. Set the image and
# the bucket, and create the secret "s3" with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
# AWS_REGION.
#
# When one pod is evicted, all ranks save and both pods exit with 75. When one dies, the other
# fails at its next step. Either way the Job replaces both, and they resume:
# from memory if one of them lands on a node that the job had before, and else from S3.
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
  completions: 2 # as --nnodes
  parallelism: 2
  backoffLimit: 20 # each pod of a failed start counts, and those of a preempted one do not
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
          command:
            # As the first process, ckpt run keeps the pod alive until the last upload has ended.
            - ckpt
            - run
            - --grace=280s
            - --
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --master-addr=train-0.train
            - /app/fashion.py
            - --root=s3://my-bucket/runs/exp1
            - --cache-dir=/cache
            - --memory-dir=/memory/ckpt
            - --memory-copies=1
            - --steps=100000
          envFrom:
            - secretRef:
                name: s3
          resources:
            requests:
              cpu: "16"
              memory: 64Gi # with room for six times the pod's state: four slots, and two copies for saves under way
            limits:
              nvidia.com/gpu: 8
          volumeMounts:
            - name: cache
              mountPath: /cache
            - name: shm
              mountPath: /dev/shm
            - name: memory
              mountPath: /memory
      volumes:
        # On the node's disk, and deleted with the pod. A volume that outlasts the pod also
        # keeps a save that was made while S3 was down.
        - name: cache
          emptyDir: {}
        # The node's own tmpfs, so that saves to memory outlast the pod. An emptyDir would not.
        # Where policy forbids a hostPath, remove this volume and the two --memory flags.
        - name: memory
          hostPath:
            path: /dev/shm
            type: Directory
        # For NCCL and the workers of data loaders.
        - name: shm
          emptyDir:
            medium: Memory
