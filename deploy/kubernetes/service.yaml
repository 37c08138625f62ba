apiVersion: v1
kind: Service
metadata:
  name: matchserve
spec:
  # Headless: the name gives every ready pod's address. Behind one address, a gRPC client would use a single pod.
  clusterIP: None
  ports:
    - {name: grpc, port: 8001, targetPort: grpc, appProtocol: kubernetes.io/h2c}
    - {name: metrics, port: 8002, targetPort: metrics}
