# Fill this in with envsubst, as docs/deploy.md shows. The placeholder is not base64, so it cannot become a token.
apiVersion: v1
kind: Secret
metadata:
  name: farside-token
type: Opaque
data:
  token: ${TOKEN_BASE64}
