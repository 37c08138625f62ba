apiVersion: apps/v1
kind: Deployment
metadata:
  name: matchserve
spec:
  # The replicas are set in autoscaler.yaml. A number here would undo its work at each apply.
  progressDeadlineSeconds: 3600
  strategy:
    # An update needs no spare GPU.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8002"
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      # The pause before stopping, and then the 20 seconds that requests in flight get.
      terminationGracePeriodSeconds: 45

      # A plan suits one TensorRT and one kind of GPU, so each pod builds and checks its own.
      initContainers:
        - name: build
          image: matchserve
          args: [build, $(PRESET), --repository=/models, --backend=$(BACKEND)]
          envFrom:
            - configMapRef: {name: matchserve}
          env: &env
            - {name: HOME, value: /home/matchserve}
          resources: &resources
            requests: {cpu: "4", memory: 12Gi}
            limits: {memory: 12Gi, nvidia.com/gpu: 1}
          securityContext: &unprivileged
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: home, mountPath: /home/matchserve}

      containers:
        - name: triton
          image: matchserve
          args:
            - serve
            - --repository=/models
            - --host=0.0.0.0
            - --
            # gRPC looks a name up again only when a connection ends. This is how clients find new replicas.
            - --grpc-max-connection-age=60000
          env: *env
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
            - {name: metrics, containerPort: 8002}
          resources: *resources
          securityContext: *unprivileged
          volumeMounts:
            - {name: models, mountPath: /models}
            - {name: home, mountPath: /home/matchserve}
            - {name: shared-memory, mountPath: /dev/shm}
          startupProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /v2/health/live, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Goes on serving until its address has left the DNS.
            preStop:
              exec: {command: [sleep, "15"]}

      volumes:
        - {name: models, emptyDir: {}}
        - {name: home, emptyDir: {}}
        # Triton passes tensors to its Python backend through this, and the default is too small.
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
