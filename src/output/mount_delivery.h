// Delivering to a mount, where no folder can be renamed. mount_decision.h explains the steps.
#pragma once

#include "output/delivery_base.h"

namespace unquant {

/// As `check_destination`.
void check_mounted_destination(const Plan& plan, const Checkpoint& source, const WorkFolder& work,
                               bool overwrite);

/// As `deliver`.
void deliver_to_mount(const DeliveryJob& job);

}  // namespace unquant
