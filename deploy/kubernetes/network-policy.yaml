# Triton has no authentication, so the network decides who may call it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: matchserve
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: matchserve}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchExpressions:
              - {key: matchserve-client, operator: In, values: ["true"]}
      ports:
        - port: grpc
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - port: metrics
