apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - deployment.yaml
  - service.yaml
  - autoscaler.yaml
  - network-policy.yaml

labels:
  - pairs:
      app.kubernetes.io/name: matchserve
    includeSelectors: true

# Where you pushed the result of `docker build --target pip .`
images:
  - name: matchserve
    newName: registry.example.com/matchserve
    newTag: 0.1.0

# A change here replaces the pods, one at a time.
configMapGenerator:
  - name: matchserve
    literals:
      - PRESET=sift
      # tensorrt, the stock backend, needs the image of `--target nvidia`.
      - BACKEND=python
