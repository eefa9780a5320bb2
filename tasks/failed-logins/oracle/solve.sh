#!/bin/bash
set -e
declare -A failures
while read -r _ result _ from; do
    address=${from#from=}
    if [ "$result" = FAILED ] && (( ++failures[$address] == 3 )); then
        echo "$address"
    fi
done < auth.log > blocklist.txt
