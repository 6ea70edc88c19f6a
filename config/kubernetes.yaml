# fetchd as a cluster's mirror of the Hugging Face Hub.
# It needs an image with fetchd installed, and a certificate for fetchd.default.svc.
#
#   kubectl create secret tls fetchd-tls --cert cert.pem --key key.pem
#   kubectl apply -f config/kubernetes.yaml && kubectl rollout status statefulset/fetchd
#   endpoint=$(kubectl exec fetchd-0 -- fetchd url --hub --expires never)
#   kubectl create secret generic hub-mirror --from-literal "HF_ENDPOINT=$endpoint"
#
# A workload then needs `envFrom: [{ secretRef: { name: hub-mirror } }]`, and SSL_CERT_FILE if the
# certificate's authority is private.
#
# With several replicas, give them the same FETCHD_TOKEN and the same `link-key` file in their state
# folder, so that one endpoint opens them all. Set FETCHD_SHARED. Keep the session affinity, since
# only the daemon that sent the start of a file knows whether it may be resumed.
apiVersion: v1
kind: Service
metadata:
  name: fetchd
spec:
  selector: { app: fetchd }
  sessionAffinity: ClientIP
  ports:
    - { name: https, port: 7878 }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fetchd
spec:
  serviceName: fetchd
  replicas: 1
  selector:
    matchLabels: { app: fetchd }
  template:
    metadata:
      labels: { app: fetchd }
    spec:
      enableServiceLinks: false # They would set variables that start with FETCHD_.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: fetchd
          image: registry.example.com/fetchd # Yours: Python, and `pip install .` of a checkout.
          command: [fetchd, serve]
          env:
            - { name: FETCHD_LISTEN, value: "0.0.0.0:7878" }
            - { name: FETCHD_ALLOWED_HOSTS, value: fetchd.default.svc }
            - { name: FETCHD_TLS_CERT, value: /tls/tls.crt }
            - { name: FETCHD_TLS_KEY, value: /tls/tls.key }
            - { name: FETCHD_CACHE_DIR, value: /data/cache }
            - { name: FETCHD_MAX_SIZE, value: 400GB }
            - { name: XDG_STATE_HOME, value: /data/state }
          ports:
            - { name: https, containerPort: 7878 }
          readinessProbe:
            httpGet: { path: /healthz, port: https, scheme: HTTPS }
          resources:
            requests: { cpu: "2", memory: 1Gi }
          volumeMounts:
            - { name: data, mountPath: /data }
            - { name: tls, mountPath: /tls, readOnly: true }
      volumes:
        - name: tls
          secret: { secretName: fetchd-tls }
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 500Gi }
