#!/bin/sh
touch /app/out.txt
