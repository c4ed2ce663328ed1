# kubernetes.md says what to supply. This fits the Kubernetes schemas, but no cluster has run it.
apiVersion: apps/v1
kind: Deployment
metadata: {name: phalanx}
spec:
  progressDeadlineSeconds: 2400
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app: phalanx}
  template:
    metadata:
      labels: {app: phalanx}
    spec:
      terminationGracePeriodSeconds: 150  # the sleep, the draining, and time for the shards to leave
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:  # with the container's, this meets the restricted level
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: phalanx
          image: your-registry/phalanx
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          env:
            - {name: HOME, value: /home/phalanx}  # also where the cluster assigns a user that the image does not know
          args:
            - serve
            - --model-id=HuggingFaceTB/SmolLM2-360M-Instruct
            - --api-key-file=/etc/phalanx/key
            - --port=8080
            - --prometheus-port=9000
            - --max-batch-size=128
            - --max-concurrent-requests=512  # well above the batch, or callers are refused before a queue forms
            - --graceful-termination-timeout=120
            - --json-output
          ports:
            - {name: http, containerPort: 8080}
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9000}
          resources:
            requests: {nvidia.com/gpu: 2, cpu: 4, memory: 32Gi}  # a shard for each GPU
            limits: {nvidia.com/gpu: 2, memory: 32Gi}
          startupProbe:  # 30 minutes to download, load and compile
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 360
          livenessProbe:  # outlasts the launcher's own restart of a router
            httpGet: {path: /livez, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 9
          readinessProbe:  # may wait for a prefill
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 5
            timeoutSeconds: 15
            failureThreshold: 2
          lifecycle:
            preStop:  # SIGTERM refuses new requests at once, so first let the Service stop sending them
              sleep: {seconds: 10}
          volumeMounts:
            - {name: key, mountPath: /etc/phalanx, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: downloads, mountPath: /home/phalanx}
            - {name: temporary, mountPath: /tmp}
      volumes:
        - name: key
          secret: {secretName: phalanx}
        - name: shared-memory  # for NCCL
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
        - name: downloads  # and compiled kernels
          emptyDir: {}
        - name: temporary
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata: {name: phalanx}
spec:
  selector: {app: phalanx}
  ports:
    - {name: http, port: 80, targetPort: http}
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: kubernetes.io/h2c}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: phalanx}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: phalanx}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: phalanx}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: phalanx}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: phalanx_queued_sequences}
        target: {type: AverageValue, averageValue: "16"}
    - type: Pods  # pods that just keep up have an empty queue, which alone would scale them away
      pods:
        metric: {name: phalanx_running_sequences}
        target: {type: AverageValue, averageValue: "96"}
  behavior:
    scaleUp:  # a pod takes minutes to start, and the queue stays long until it has
      policies: [{type: Pods, value: 2, periodSeconds: 300}]
    scaleDown:
      stabilizationWindowSeconds: 600
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
