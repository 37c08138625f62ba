apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: matchserve
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: matchserve}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    # From ../prometheus-adapter.yaml.
    - type: Pods
      pods:
        metric: {name: matchserve_queue_seconds_per_second}
        target: {type: AverageValue, averageValue: "8"}
  # A new pod takes minutes to build its plans, so add few at a time and part with them slowly.
  behavior:
    scaleUp:
      policies:
        - {type: Pods, value: 2, periodSeconds: 300}
    scaleDown:
      stabilizationWindowSeconds: 900
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: matchserve
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: matchserve}
