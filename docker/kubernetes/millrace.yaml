# Three servers with sidecars, behind one Service. They wait for the secret `millrace`; see docs/deployment.md.
apiVersion: v1
kind: Service
metadata:
  name: millrace
spec:
  selector: {app.kubernetes.io/name: millrace}
  # A sequence lives on the server that started it.
  sessionAffinity: ClientIP
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: millrace
spec:
  replicas: 3
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {app.kubernetes.io/name: millrace}
  template:
    metadata:
      labels: {app.kubernetes.io/name: millrace}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      # The pause before stopping, and then --request-timeout.
      terminationGracePeriodSeconds: 80
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: millrace}
      # As an init container that keeps running, the sidecar is stopped only after its server has drained.
      initContainers:
        - name: sidecar
          restartPolicy: Always
          image: millrace:cpu
          args: [sidecar, --listen, "0.0.0.0:7000", --advertise, "$(POD_IP):7000"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - {name: MILLRACE_DATABASE_URL_FILE, value: /secrets/database-url}
            - {name: MILLRACE_DATABASE_WAIT, value: 2m}
            - {name: MILLRACE_CLUSTER_SECRET_FILE, value: /secrets/cluster-secret}
          ports:
            - {name: collectives, containerPort: 7000}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
      containers:
        - name: server
          image: millrace:cpu
          args: [serve, --sidecar, "127.0.0.1:7000", --cache-limit, 10GiB, --log-format, json]
          env:
            - {name: MILLRACE_DATABASE_URL_FILE, value: /secrets/database-url}
            - {name: MILLRACE_DATABASE_WAIT, value: 2m}
            - {name: MILLRACE_CLUSTER_SECRET_FILE, value: /secrets/cluster-secret}
            # Below the volume's root, which belongs to root, so that the server can keep it private.
            - {name: MILLRACE_DATA_DIR, value: /data/millrace}
            - {name: MILLRACE_ADMIN_KEY_FILE, value: /secrets/admin-key}
          ports:
            - {name: api, containerPort: 8000}
          # The health routes need no TLS, even when the rest of the port does.
          startupProbe:
            httpGet: {path: /v2/health/live, port: api}
            periodSeconds: 2
            failureThreshold: 90
          # It also fails once every GPU has, since only a new process can use them again.
          livenessProbe:
            httpGet: {path: /v2/health/live, port: api}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: api}
            periodSeconds: 5
            timeoutSeconds: 5
          # Lets the Service stop sending requests before the port closes.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          # --threads and --memory-limit follow these limits.
          resources:
            limits: {cpu: "2", memory: 4Gi}
          securityContext: *confined
          volumeMounts:
            - {name: secrets, mountPath: /secrets, readOnly: true}
            - {name: tls, mountPath: /tls, readOnly: true}
            - {name: cache, mountPath: /data}
      volumes:
        - name: cache
          emptyDir: {}
        # For MILLRACE_TLS_CERT and MILLRACE_TLS_KEY. A renewed secret reaches it, and is served with no restart.
        - name: tls
          secret: {secretName: millrace-tls, optional: true, defaultMode: 288}
        - name: secrets
          secret:
            secretName: millrace
            # 0440: only the pod's group reads them.
            defaultMode: 288
            items:
              - {key: admin-key, path: admin-key}
              - {key: cluster-secret, path: cluster-secret}
              - {key: database-url, path: database-url}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: millrace
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: millrace}
---
# Anybody may reach the API, and only other nodes the sidecars.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: millrace
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: millrace}
  ingress:
    - ports:
        - {port: api}
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: millrace}
