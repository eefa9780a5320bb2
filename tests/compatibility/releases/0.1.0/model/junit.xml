<?xml version="1.0" encoding="utf-8"?>
<testsuites name="proctor" tests="2" failures="1" errors="0" time="0.183">
  <testsuite name="desk" timestamp="2027-01-04T13:07:01" tests="2" failures="1" errors="0" time="0.183" skipped="0">
    <testcase name="cancel" classname="desk" time="0.174" />
    <testcase name="hours" classname="desk" time="0.009">
      <failure message="answer: expected it to contain &quot;nine&quot;, and got &quot;At ten.&quot;">attempt 1 failed
answer: expected it to contain "nine", and got "At ten."</failure>
    </testcase>
  </testsuite>
</testsuites>
