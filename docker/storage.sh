#!/bin/sh
# Runs SeaweedFS with one bucket, for whoever has AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY:
#
#     docker/storage.sh FOLDER BUCKET ADDRESS PORT
#
# Of its eight ports only S3's asks for a password, and that cannot listen elsewhere without its open gRPC twin.
# So all are on loopback, after PORT, and socat passes on the one.
set -eu
usage="usage: $0 FOLDER BUCKET ADDRESS PORT"
folder=${1:?$usage} bucket=${2:?$usage} address=${3:?$usage} port=${4:?$usage}
: "${AWS_ACCESS_KEY_ID:?}" "${AWS_SECRET_ACCESS_KEY:?}" # without them it would let everyone in
s3=$((port + 1)) master=$((port + 2)) master_grpc=$((port + 3)) filer=$((port + 4)) filer_grpc=$((port + 5))

cd "$folder"
weed -logtostderr server -dir=. -ip=127.0.0.1 -ip.bind=127.0.0.1 \
    -master.port=$master -master.port.grpc=$master_grpc -master.peers=none -master.telemetry=false \
    -master.volumeSizeLimitMB=1024 \
    -volume.port=$((port + 6)) -volume.port.grpc=$((port + 7)) -volume.max=0 -volume.preStopSeconds=0 \
    -filer.port=$filer -filer.port.grpc=$filer_grpc -filer.localSocket=filer.sock \
    -s3 -s3.port=$s3 -s3.port.grpc=$((port + 8)) -s3.port.iceberg=0 -s3.iam=false -s3.localSocket=s3.sock &
weed=$! warming= forwarder=
trap 'kill $weed $warming $forwarder 2>/dev/null; wait' EXIT
trap 'exit 0' TERM INT

ask() {
    printf '%s\n' "$@" | weed shell -master=127.0.0.1:$master.$master_grpc -filer=127.0.0.1:$filer.$filer_grpc
}

until socat /dev/null TCP:127.0.0.1:$s3 2>/dev/null; do
    kill -0 $weed
    sleep 0.2
done
sleep 15 & # for so long the master holds writes back
warming=$!
ask s3.bucket.list | grep -q "^ *$bucket[[:space:]]" || ask "s3.bucket.create -name $bucket"
ask "fs.configure -locationPrefix=/buckets/$bucket/ -fsync -volumeGrowthCount=1 -apply" >/dev/null
wait $warming
warming=

socat -b 262144 "TCP-LISTEN:$port,bind=$address,backlog=1024,fork,reuseaddr,nodelay,keepalive" TCP:127.0.0.1:$s3,nodelay &
forwarder=$!
wait $weed
