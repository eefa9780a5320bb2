<?xml version="1.0" encoding="utf-8"?>
<testsuites name="proctor" tests="3" failures="0" errors="0" time="0.293">
  <testsuite name="tasks" timestamp="2027-01-04T13:07:00" tests="1" failures="0" errors="0" time="0.113" skipped="0">
    <testcase name="count" classname="tasks" time="0.113" />
  </testsuite>
  <testsuite name="desk" timestamp="2027-01-04T13:07:00" tests="2" failures="0" errors="0" time="0.180" skipped="0">
    <testcase name="cancel" classname="desk" time="0.086" />
    <testcase name="hours" classname="desk" time="0.094" />
  </testsuite>
</testsuites>
