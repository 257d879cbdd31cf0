{{/*
Objects have fixed names, as a node has one socket and clients name its claim. No pod's labels have a
version, so that a new chart alone restarts nothing.
*/}}
{{- define "gpumemd.labels" -}}
app.kubernetes.io/part-of: gpumemd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
helm.sh/chart: {{ printf "%s-%s" .Chart.Name .Chart.Version | replace "+" "_" }}
{{- end }}

{{/*
A string of YAML, and of TOML if it has no control characters. Unescaped, Helm would delete the
words "<no value>" from it.
*/}}
{{- define "gpumemd.string" -}}
{{ quote . | replace "<" `\u003c` }}
{{- end }}

{{/* A string for an argument or a variable, in which Kubernetes would otherwise expand $(NAME). */}}
{{- define "gpumemd.literal" -}}
{{ include "gpumemd.string" (replace "$" "$$" .) }}
{{- end }}

{{/* Takes a list of the root context and an image's values. */}}
{{- define "gpumemd.image" -}}
{{- $image := last . -}}
image: {{ printf "%s:%s" $image.repository ($image.tag | default (first .).Chart.AppVersion) | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "gpumemd.peersHost" -}}
gpumemd-peers.{{ .Release.Namespace }}.svc
{{- end }}

{{- define "gpumemd.confined" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}

{{/* What the specs of all pods have. */}}
{{- define "gpumemd.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- $tolerations := .Values.tolerations }}
{{- if ne .Values.gpu.access "none" }}
{{- $tolerations = append $tolerations (dict "key" "nvidia.com/gpu" "operator" "Exists" "effect" "NoSchedule") }}
{{- end }}
{{- with $tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/*
Where the daemon and the keeper run: on nodes with a GPU, unless its driver is being changed.

Both hold the driver's files open, so it cannot be unloaded while either runs, and the GPU Operator
evicts no DaemonSet. It does change two labels meanwhile, and the pods then leave the node. NotIn also
holds where a label does not exist.
*/}}
{{- define "gpumemd.nodeAgent" -}}
{{ include "gpumemd.pod" . }}
terminationGracePeriodSeconds: 10
{{- with .Values.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- $selector := deepCopy .Values.nodeSelector }}
{{- if eq .Values.gpu.access "nri" }}
{{- /* Before it unloads the driver, the Operator waits for the pods that have this selector. */}}
{{- $_ := set $selector "nvidia.com/gpu.deploy.client" "true" }}
{{- end }}
{{- with $selector }}
nodeSelector: {{ toJson . }}
{{- end }}
{{- if ne .Values.gpu.access "none" }}
affinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        {{- /* The Operator's label, then the forms that Node Feature Discovery's can have. */}}
        {{- range list
              "nvidia.com/gpu.present"
              "feature.node.kubernetes.io/pci-10de.present"
              "feature.node.kubernetes.io/pci-0302_10de.present"
              "feature.node.kubernetes.io/pci-0300_10de.present" }}
        - matchExpressions:
            - {key: {{ . }}, operator: In, values: ["true"]}
            - key: nvidia.com/gpu.deploy.client
              operator: NotIn
              values: ["false", paused-for-driver-upgrade, paused-for-mig-change]
            - key: nvidia.com/gpu.deploy.device-plugin
              operator: NotIn
              values: [paused-for-driver-upgrade, paused-for-mig-change]
        {{- end }}
{{- end }}
{{- end }}
