<?xml version="1.0" encoding="utf-8"?>
<testsuites name="proctor" tests="3" failures="1" errors="0" time="5.103">
  <testsuite name="orders" timestamp="2027-01-07T21:18:51" tests="3" failures="1" errors="0" time="5.103" skipped="0">
    <testcase name="cancel" classname="orders" time="1.739" />
    <testcase name="forbidden" classname="orders" time="1.696">
      <failure message="must_not_call: cancel: forbids cancel with {&quot;id&quot;: 7}, but saw call 1 (cancel {&quot;notify&quot;: true, &quot;id&quot;: &quot;7&quot;})">attempt 1 failed
must_not_call: cancel: forbids cancel with {"id": 7}, but saw call 1 (cancel {"notify": true, "id": "7"})</failure>
    </testcase>
    <testcase name="lookup" classname="orders" time="1.668" />
  </testsuite>
</testsuites>
