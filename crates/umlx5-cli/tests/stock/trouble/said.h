/* Each case prints the explanations that it has earned, and explanations.rs looks for just those. */
#pragma once

#include "verbs.h"

#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#define said(format, ...) dprintf(STDOUT_FILENO, "said [%d]: " format "\n", getpid(), ##__VA_ARGS__)
#define said_of(e, format, ...) said("queue pair %#x: " format, (e)->qp->qp_num, ##__VA_ARGS__)
#define said_bug(e, format, ...) said("bug: queue pair %#x: " format, (e)->qp->qp_num, ##__VA_ARGS__)

#define ADDRESS "%#" PRIx64
