# docs/deployment.md has the steps. Kafka and the Secret named freshrank are yours to provide.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [trainer.yaml, worker.yaml, services.yaml]
images:
  - name: freshrank
    newName: freshrank  # where you pushed the image
    newTag: 0.2.0
configMapGenerator:
  - name: freshrank
    files: [freshrank.toml]
