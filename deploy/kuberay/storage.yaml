# Run folders, the job database and downloaded models. Its storage class must support file locks.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: paceline-shared
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 1Ti}
