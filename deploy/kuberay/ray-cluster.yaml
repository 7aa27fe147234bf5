apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: paceline
spec:
  rayVersion: 2.61.0  # KubeRay chooses its probes by this.
  authOptions: {mode: token, secretName: paceline-tokens}
  headGroupSpec:
    rayStartParams:
      num-cpus: "0"  # Keeps actors away: the jobs' controllers run here.
      num-gpus: "0"
      object-store-memory: "1073741824"  # Unset, Ray takes 30% of the memory, more than /dev/shm holds.
    template:
      metadata: &node-metadata
        labels: {paceline/ray-node: "true"}
      spec:
        automountServiceAccountToken: false
        terminationGracePeriodSeconds: &grace 600  # for one step and a save
        securityContext: &pod-security
          runAsNonRoot: true
          runAsUser: 1000
          runAsGroup: 1000
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch  # Or each start would walk through every checkpoint.
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray
            image: paceline
            securityContext: &container-security
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            lifecycle: &save-first
              preStop: {exec: {command: [paceline, pre-stop]}}
            env:
              # Jobs wait for these nodes while their pods start. Keep it in step with the groups below.
              - name: PACELINE_AUTOSCALER_NODES
                value: >-
                  [{"CPU": 64, "GPU": 8, "trainer": 1, "count": 1}, {"CPU": 64, "GPU": 8, "rollout": 1, "count": 1}]
            envFrom:  # Each job passes on to its actors what they need of these.
              - secretRef: {name: paceline-job-secrets, optional: true}
            resources:  # About 2 GiB for each job's controller, besides Ray's own.
              requests: {cpu: "4", memory: 16Gi}
              limits: {memory: 16Gi}
            volumeMounts: &mounts
              - {name: shared, mountPath: /shared}
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - &shared {name: shared, persistentVolumeClaim: {claimName: paceline-shared}}
          - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
  # A pod takes all GPUs of a node: NCCL uses NVLink only within a pod. A job without `pools` uses both groups.
  workerGroupSpecs:
    - groupName: trainer
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        # A job's `pools` names this. KubeRay pastes it into a shell line, hence the inner quotes.
        resources: "'{\"trainer\": 1}'"
        object-store-memory: "4294967296"
      template:
        metadata: *node-metadata
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: *grace
          securityContext: *pod-security
          tolerations: &gpu-nodes
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray
              image: paceline
              securityContext: *container-security
              lifecycle: *save-first
              resources: &whole-node  # For InfiniBand or RoCE, add your device plugin's resource.
                limits: {cpu: "64", memory: 900Gi, nvidia.com/gpu: "8"}
              volumeMounts: *mounts
          volumes:
            - *shared
            # NCCL and vLLM use it too. What it holds counts against the memory limit.
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 64Gi}}
    - groupName: rollout
      replicas: 1
      minReplicas: 0
      maxReplicas: 8
      rayStartParams:
        resources: "'{\"rollout\": 1}'"
        object-store-memory: "4294967296"
      template:
        metadata: *node-metadata
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: *grace
          securityContext: *pod-security
          tolerations: *gpu-nodes
          containers:
            - name: ray
              image: paceline
              securityContext: *container-security
              lifecycle: *save-first
              resources: *whole-node
              volumeMounts: *mounts
          volumes:
            - *shared
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 64Gi}}
