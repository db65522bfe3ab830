// Makes every call that no other file defines an error by name. It would otherwise reach NVIDIA's
// own library, which knows nothing of this one's streams and memory. The Makefile lists the names.
extern "C" {

int sim_missing_call(const char* name);

#define CALL(name) \
  [[gnu::weak]] int name() { return sim_missing_call(#name); }
#include "all_calls.inc"
}
