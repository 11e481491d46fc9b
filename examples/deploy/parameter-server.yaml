# Three parameter servers with their checkpoints in S3. Set the image and the bucket, and
# create three secrets:
#
#   s3        AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION
#   ps-tls    tls.crt and tls.key, valid for ps-0.ps, ps-1.ps and ps-2.ps, and ca.crt
#   ps-token  token, which the trainers send too
#
# To change the number of servers, change replicas and the list of servers together, and
# restart the servers and the trainers. The checkpoint loads on any number.
apiVersion: v1
kind: ConfigMap
metadata:
  name: ps
data:
  serve.yaml: |
    root: s3://my-bucket/runs/ctr
    servers: ["ps-0.ps:7070", "ps-1.ps:7070", "ps-2.ps:7070"]
    trainers: 4
    listen: ":7070"
    metrics_listen: ":9090"
    tls:
      cert: /etc/ckpt/tls/tls.crt
      key: /etc/ckpt/tls/tls.key
      ca: /etc/ckpt/tls/ca.crt
    token_file: /etc/ckpt/token/token
    keep:
      last: 3
    deltas: true
    sparse:
      embeddings:
        dim: 9
        mode: sync
    dense:
      weights:
        size: 430801
        mode: sync
        initializer: uniform_random&1&-0.05&0.05
        optimizer: adam
        learning_rate: 0.001
---
apiVersion: v1
kind: Service
metadata:
  name: ps
spec:
  clusterIP: None
  # A pod that is shutting down must stay reachable until the last checkpoint is done.
  publishNotReadyAddresses: true
  selector:
    app: ps
  ports:
    - name: grpc
      port: 7070
    - name: metrics
      port: 9090
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: ps
spec:
  serviceName: ps
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: ps
  template:
    metadata:
      labels:
        app: ps
    spec:
      # Long enough to write a full checkpoint.
      terminationGracePeriodSeconds: 600
      containers:
        - name: server
          image: ckpt-example
          imagePullPolicy: IfNotPresent
          # The pod's ordinal is its position in the list of servers.
          command: [ckpt, serve, --config=/etc/ckpt/config/serve.yaml]
          envFrom:
            - secretRef:
                name: s3
          ports:
            - name: grpc
              containerPort: 7070
            - name: metrics
              containerPort: 9090
          # The port opens once the tables are restored. The kubelet's gRPC probe cannot use TLS.
          readinessProbe:
            tcpSocket:
              port: grpc
            periodSeconds: 2
          resources:
            requests:
              cpu: "2"
              memory: 8Gi
          volumeMounts:
            - name: config
              mountPath: /etc/ckpt/config
            - name: tls
              mountPath: /etc/ckpt/tls
            - name: token
              mountPath: /etc/ckpt/token
      volumes:
        - name: config
          configMap:
            name: ps
        - name: tls
          secret:
            secretName: ps-tls
        - name: token
          secret:
            secretName: ps-token
