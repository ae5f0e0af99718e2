// Moving a finished conversion into place. Any number of runs may do each step, or repeat it.
#pragma once

#include "convert/work_folder.h"

namespace unquant {

/// Whether some run has begun to publish this plan, and has not finished.
bool is_publishing(const WorkFolder& work);

/// Begins to publish a work folder in which every file is finished. False if another run has.
bool begin_publishing(const WorkFolder& work);

/// Takes publishing from wherever it stands to its end: all old files out, then all new ones in.
/// Returns false if there was nothing, or not everything, left to publish.
bool finish_publishing(const Plan& plan, const WorkFolder& work, bool overwrite);

}  // namespace unquant
