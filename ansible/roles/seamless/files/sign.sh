#!/bin/sh
# Print a certificate for the request on standard input, kept in $CERTIFICATE. A new one is issued only if the kept one
# is for another key, name or CA, or ends within 30 days. With DRY=yes nothing is written, and nothing printed in that case.
set -eu
umask 077
fail() { echo "$*" >&2; exit 1; }
command -v openssl >/dev/null || fail "the controller needs openssl to sign the fleet's certificates"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cat >"$work/request"

holds() {
    [ -f "$CERTIFICATE" ] && [ "$(cat "$CERTIFICATE.for" 2>/dev/null)" = "$NAMES $USAGE" ] &&
        [ "$(openssl req -in "$work/request" -noout -pubkey)" = "$(openssl x509 -in "$CERTIFICATE" -noout -pubkey)" ] &&
        openssl verify -partial_chain -CAfile "$CA" "$CERTIFICATE" >/dev/null 2>&1 &&
        openssl x509 -in "$CERTIFICATE" -noout -checkend 2592000 >/dev/null
}
if ! holds; then
    [ "$DRY" = no ] || exit 0
    mkdir -p "${CERTIFICATE%/*}"
    if [ "$OWN_CA" = yes ] && [ ! -e "$CA" ]; then
        printf '[req]\ndistinguished_name=name\n[name]\n' >"$work/config"
        openssl req -config "$work/config" -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 7300 \
            -subj "/CN=SEaMLESS fleet CA" -addext basicConstraints=critical,CA:TRUE \
            -addext keyUsage=critical,keyCertSign,cRLSign -addext subjectKeyIdentifier=hash -keyout "$CA_KEY" -out "$CA"
    fi
    [ -r "$CA" ] && [ -r "$CA_KEY" ] || fail "cannot read the CA's certificate '$CA' or its key '$CA_KEY'"
    printf '%s\n' "subjectAltName=$NAMES" "extendedKeyUsage=$USAGE" keyUsage=critical,digitalSignature \
        basicConstraints=CA:FALSE subjectKeyIdentifier=hash authorityKeyIdentifier=keyid >"$work/extensions"
    openssl x509 -req -in "$work/request" -CA "$CA" -CAkey "$CA_KEY" -set_serial "0x$(openssl rand -hex 16)" \
        -days 1825 -extfile "$work/extensions" -out "$work/certificate"
    mv "$work/certificate" "$CERTIFICATE"
    echo "$NAMES $USAGE" >"$CERTIFICATE.for"
fi
cat "$CERTIFICATE"
