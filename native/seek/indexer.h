// Gets a file's seek index: from the catalogue if a sound one is there, else by walking the file and recording it.
//
// An entry is a checksum, then the bit position and three predictors of every n-th MCU. The file's own header and
// length give n, and so the entry's size: nothing in an entry is trusted to size or to index anything.
#pragma once

#include "jpeg/decoder.h"
#include "seek/catalogue.h"

namespace feedline::seek {

// Each thread has one, and reuses it from file to file.
class Indexer {
public:
    // Fills `index`, or returns false if the scan is damaged. `decoder` must have read the scan of `file`, and
    // `catalogue` may be null. `offered` is used if it proves to be this file's entry.
    bool find(Bytes file, jpeg::Decoder& decoder, Catalogue* catalogue, Bytes offered, jpeg::SeekIndex& index);
    // Returns the entry of the last file that `find` succeeded on with a catalogue. It is empty if that file gets none.
    Bytes entry() const { return found_; }
    // Tells whether that entry existed already.
    bool had_entry() const { return had_entry_; }

private:
    bool had_entry_ = false;
    Bytes found_;
    Buffer<uint8_t> entry_;
    Buffer<jpeg::SeekPoint> points_;
};

}  // namespace feedline::seek
