# Refuse a pod unless its image is signed and has signed provenance. Replace the repository, and paste cosign.pub.
# A signature that is made with a key is in no transparency log, so ignoreTlog is required.
#
# For keyless signatures, replace the `keys` entry with this one:
#   - keyless:
#       issuer: https://token.actions.githubusercontent.com
#       subject: https://github.com/TEAM/REPOSITORY/.github/workflows/device.yml@refs/heads/main
#       rekor:
#         url: https://rekor.sigstore.dev
# Every keyless provenance of an image must match `subject`. If several workflows or branches sign it, use a `*` there.
# Kyverno takes Fulcio's intermediate certificate from the signature. By its source, cosign 3.1 no longer stores it
# there, so with 3.1 put Fulcio's intermediate and root certificates in `keyless.roots`.
apiVersion: kyverno.io/v1
kind: ClusterPolicy
metadata:
  name: signed-vllm
spec:
  background: false
  webhookConfiguration:
    timeoutSeconds: 30
  rules:
    - name: signature-and-provenance
      match:
        any:
          - resources:
              kinds: [Pod]
      verifyImages:
        - imageReferences: ["registry.example.com/team/vllm:*", "registry.example.com/team/vllm@*"]
          failureAction: Enforce
          attestors: &signer
            - entries:
                - keys:
                    publicKeys: |-
                      -----BEGIN PUBLIC KEY-----
                      ...
                      -----END PUBLIC KEY-----
                    rekor:
                      ignoreTlog: true
                    ctlog:
                      ignoreSCT: true
          attestations:
            - type: https://slsa.dev/provenance/v1
              attestors: *signer
              conditions:
                - all:
                    - key: "{{ buildDefinition.buildType }}"
                      operator: Equals
                      value: urn:vllm-kiln:build:v1
