# One Postgres. To use a managed one, leave this file out and put its address in the secret's database-url.
apiVersion: v1
kind: Service
metadata:
  name: millrace-postgres
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: millrace-postgres}
  ports:
    - {name: postgres, port: 5432}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: millrace-postgres
spec:
  serviceName: millrace-postgres
  selector:
    matchLabels: {app.kubernetes.io/name: millrace-postgres}
  template:
    metadata:
      labels: {app.kubernetes.io/name: millrace-postgres}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        runAsGroup: 999
        fsGroup: 999
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: postgres
          image: postgres:17-bookworm
          env:
            - {name: POSTGRES_USER, value: millrace}
            - {name: POSTGRES_INITDB_ARGS, value: --data-checksums}
            - name: POSTGRES_PASSWORD
              valueFrom:
                secretKeyRef: {name: millrace, key: postgres-password}
            # Below the volume's root, which is not empty.
            - {name: PGDATA, value: /var/lib/postgresql/data/millrace}
          ports:
            - {name: postgres, containerPort: 5432}
          readinessProbe:
            exec:
              command: [pg_isready, -q, -h, 127.0.0.1, -U, millrace]
            timeoutSeconds: 5
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: database, mountPath: /var/lib/postgresql/data}
  volumeClaimTemplates:
    - metadata:
        name: database
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: millrace-postgres
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: millrace-postgres}
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: millrace}
      ports:
        - {port: postgres}
