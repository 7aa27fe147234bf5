# A small job on the cluster of ray-cluster.yaml. The image holds its files, so every node finds them.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: paceline-example
spec:
  clusterSelector: {ray.io/cluster: paceline}
  entrypoint: >-
    paceline run /opt/paceline/examples/own_reward.yaml --patient
    name=example output=/shared/runs/example pools.trainer=trainer pools.rollout=rollout
  # `ray job stop` would kill the job after 3 seconds, before it has saved.
  runtimeEnvYAML: |
    env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "600"}
  # KubeRay adds the command and the cluster's token. Its default pod has no label or security settings.
  submitterPodTemplate:
    metadata:
      labels: {paceline/submitter: "true"}
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: paceline
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 1Gi}
