# Pod N is farside-N.farside:2222. Workers take their task names from each client's cluster, so scaling needs no edit.
apiVersion: v1
kind: Service
metadata:
  name: farside
spec:
  clusterIP: None
  # Clients judge for themselves whether a worker is alive, so a busy one must keep its name.
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: farside
  ports:
    - name: grpc
      port: 2222
      appProtocol: grpc
    - name: tcp-data
      port: 3222
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: farside
spec:
  serviceName: farside
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: farside
  template:
    metadata:
      labels:
        app.kubernetes.io/name: farside
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: worker
          image: farside:0.1.0
          args:
            - worker
            - --listen=0.0.0.0:2222
            - --data-port=3222
            - --token-file=/run/farside/token
            - --threads=$(CPUS)
            - --drain-timeout=20
          env:
            # BLAS would otherwise start a thread for each of the node's cores.
            - name: CPUS
              valueFrom:
                resourceFieldRef:
                  resource: requests.cpu
          ports:
            - name: grpc
              containerPort: 2222
            - name: tcp-data
              containerPort: 3222
          # The worker keeps its tensors under three quarters of the memory limit.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
          startupProbe:
            grpc:
              port: 2222
            periodSeconds: 1
            failureThreshold: 120
          readinessProbe:
            grpc:
              port: 2222
            periodSeconds: 5
            timeoutSeconds: 5
          # A restart loses every tensor, and a kernel that holds the GIL delays the answer, so allow ten minutes.
          livenessProbe:
            grpc:
              port: 2222
            periodSeconds: 30
            timeoutSeconds: 10
            failureThreshold: 20
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: token
              mountPath: /run/farside
              readOnly: true
      volumes:
        - name: token
          secret:
            secretName: farside-token
            defaultMode: 288 # 0440
