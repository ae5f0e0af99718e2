// From a server's refusal to a finding that says what to do about it.
#pragma once

#include "remote/client.h"

namespace unquant::remote {

/// Throws the `Error` for a response that is neither a success nor worth retrying.
[[noreturn]] void fail_refused(const Request& request, const Response& response,
                               const Environment& environment);

/// The same for a signed URL that is refused although it is new.
[[noreturn]] void fail_signature_refused(const Request& request, const Response& response,
                                         const Environment& environment);

[[noreturn]] void fail_offline(const Subject& subject);

}  // namespace unquant::remote
