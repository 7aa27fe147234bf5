apiVersion: apps/v1
kind: Deployment
metadata:
  name: paceline
spec:
  replicas: 1
  strategy: {type: Recreate}  # One server at a time may use the state folder.
  selector:
    matchLabels: {app.kubernetes.io/name: paceline-control-plane}
  template:
    metadata:
      labels: {app.kubernetes.io/name: paceline-control-plane, paceline/ray-node: "true"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false  # The Service's name would give variables that start with PACELINE_.
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: control-plane
          image: paceline
          # The server is a Ray driver, which needs a node in its own pod. That node offers nothing to jobs,
          # and its workers must not inherit the server's token.
          command: [bash, -ec]
          args:
            - |
              env -u PACELINE_TOKEN ray start --address="$RAY_ADDRESS" --num-cpus=0 --num-gpus=0 \
                --object-store-memory=268435456
              exec paceline serve --host 0.0.0.0 --port 8700 --state /shared/service --max-jobs 4
          env:
            - {name: RAY_ADDRESS, value: "paceline-head-svc:6379"}
            - {name: RAY_AUTH_MODE, value: token}
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-tokens, key: auth_token}
            - name: PACELINE_TOKEN
              valueFrom:
                secretKeyRef: {name: paceline-tokens, key: paceline_token}
          envFrom:  # The server hides these in the logs that it serves.
            - secretRef: {name: paceline-job-secrets, optional: true}
          ports:
            - {name: http, containerPort: 8700}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # Only a restart joins a head that was replaced, and jobs outlive the server.
          livenessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
            periodSeconds: 20
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "1", memory: 3Gi}
            limits: {memory: 3Gi}
          volumeMounts:
            - {name: shared, mountPath: /shared}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: shared, persistentVolumeClaim: {claimName: paceline-shared}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 512Mi}}
---
apiVersion: v1
kind: Service
metadata:
  name: paceline
spec:
  selector: {app.kubernetes.io/name: paceline-control-plane}
  ports:
    - {name: http, port: 8700, targetPort: http}
