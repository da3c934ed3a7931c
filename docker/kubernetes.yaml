# graphtap as a sidecar of graph-node's index node. It expects two secrets and a config map:
#
#   kubectl create secret generic graph-node --from-env-file=graph-node.env
#   kubectl create secret generic graphtap \
#     --from-literal=GRAPHTAP_SOURCE=postgresql://... --from-literal=POSTGRES_SINK=postgresql://...
#   kubectl create configmap graphtap --from-file=docker/pipeline.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: graph-node
spec:
  replicas: 1
  strategy:
    type: Recreate # Two index nodes must not share a node id.
  selector:
    matchLabels: {app: graph-node}
  template:
    metadata:
      labels: {app: graph-node}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9187"
    spec:
      containers:
        - name: graph-node
          image: graphprotocol/graph-node:v0.45.0
          envFrom:
            - secretRef: {name: graph-node}
          ports:
            - {name: graphql, containerPort: 8000}
            - {name: admin, containerPort: 8020}

        - name: graphtap
          image: registry.example.com/graphtap:0.1.0 # Built from docker/Dockerfile.
          args:
            - run
            - /etc/graphtap/pipeline.yaml
            - --secrets-dir=/run/secrets/graphtap
            - --listen=0.0.0.0:9187
            - --log-format=json
          env:
            - name: GRAPHTAP_SOURCE
              valueFrom:
                secretKeyRef: {name: graphtap, key: GRAPHTAP_SOURCE}
          ports:
            - {name: graphtap, containerPort: 9187}
          # No readinessProbe: a pod is ready only when all its containers are, so a sink that is
          # down would count against graph-node. In a pod of its own, probe /readyz.
          livenessProbe:
            httpGet: {path: /healthz, port: graphtap}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: pipeline, mountPath: /etc/graphtap, readOnly: true}
            - {name: secrets, mountPath: /run/secrets/graphtap, readOnly: true}
            - {name: spill, mountPath: /tmp} # Very large transactions spill here.
            - {name: state, mountPath: /var/lib/graphtap} # Of joins and aggregates.
      volumes:
        - name: pipeline
          configMap: {name: graphtap}
        - name: secrets
          secret: {secretName: graphtap}
        - name: spill
          emptyDir: {}
        - name: state
          emptyDir: {} # A new pod builds it again. A persistent volume saves that time.
---
apiVersion: v1
kind: Service
metadata:
  name: graph-node
spec:
  selector: {app: graph-node}
  # A container that has exited also makes its pod unready. graphtap exits on an error that needs a
  # person, and graph-node should stay reachable meanwhile.
  publishNotReadyAddresses: true
  ports:
    - {name: graphql, port: 8000}
