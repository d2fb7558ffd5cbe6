#!/bin/bash
echo "$STAGE" > /opt/stage
