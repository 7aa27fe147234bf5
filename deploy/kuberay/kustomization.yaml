# docs/deploy.md says what to change here, and how to make the Secret that the pods refer to.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: paceline
resources:
  - storage.yaml
  - ray-cluster.yaml
  - control-plane.yaml
  - network-policies.yaml
  - ray-job.yaml
images:
  - name: paceline
    newName: registry.example.com/paceline
    newTag: 0.1.0
