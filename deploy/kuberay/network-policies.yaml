# Nothing may connect to a pod of this namespace, except as the policies below allow.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-deny-ingress
spec:
  podSelector: {}
  policyTypes: [Ingress]
---
# Ray, NCCL and Gloo choose their ports as they start. The last two have no authentication.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-ray-nodes
spec:
  podSelector:
    matchLabels: {paceline/ray-node: "true"}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {paceline/ray-node: "true"}
---
# A RayJob's submitter starts the job, and KubeRay's operator asks how it fares.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-ray-jobs-api
spec:
  podSelector:
    matchLabels: {ray.io/cluster: paceline, ray.io/node-type: head}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {paceline/submitter: "true"}
        - namespaceSelector:
            matchLabels: {paceline/kuberay-operator: "true"}
      ports:
        - {port: 8265}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: paceline-clients
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: paceline-control-plane}
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {paceline/client: "true"}
      ports:
        - {port: 8700}
