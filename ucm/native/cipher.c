/* AES-256-GCM on single pages, by OpenSSL. Through Python, each page would have to wait for the engine's GIL. */
#include <dlfcn.h>
#include <string.h>

#include "jobs.h"

#define GET_TAG 0x10 /* OpenSSL's EVP_CTRL_AEAD_GET_TAG */
#define SET_TAG 0x11
#define SAME_DIRECTION -1
#define NONCE_BYTES 12

/* Looked up when a key is first used, so that UCM builds and runs without the library. */
static struct {
    Cipher *(*EVP_CIPHER_CTX_new)(void);
    void (*EVP_CIPHER_CTX_free)(Cipher *);
    const void *(*EVP_aes_256_gcm)(void);
    int (*EVP_CipherInit_ex)(Cipher *, const void *kind, void *engine, const uint8_t *key, const uint8_t *nonce, int);
    int (*EVP_CipherUpdate)(Cipher *, uint8_t *to, int *written, const uint8_t *from, int bytes);
    int (*EVP_CipherFinal_ex)(Cipher *, uint8_t *to, int *written);
    int (*EVP_CIPHER_CTX_ctrl)(Cipher *, int request, int bytes, void *data);
} openssl;

#define LOOK_UP(library, name) (openssl.name = dlsym(library, #name))

bool cipher_load(void) {
    void *library = dlopen("libcrypto.so.3", RTLD_NOW);
    if (!library) library = dlopen("libcrypto.so.1.1", RTLD_NOW);
    return library && LOOK_UP(library, EVP_CIPHER_CTX_new) && LOOK_UP(library, EVP_CIPHER_CTX_free) &&
           LOOK_UP(library, EVP_aes_256_gcm) && LOOK_UP(library, EVP_CipherInit_ex) &&
           LOOK_UP(library, EVP_CipherUpdate) && LOOK_UP(library, EVP_CipherFinal_ex) &&
           LOOK_UP(library, EVP_CIPHER_CTX_ctrl);
}

Cipher *cipher_new(const uint8_t *key, bool encrypts) {
    Cipher *cipher = openssl.EVP_CIPHER_CTX_new();
    if (cipher && openssl.EVP_CipherInit_ex(cipher, openssl.EVP_aes_256_gcm(), NULL, key, NULL, encrypts) > 0)
        return cipher;
    cipher_free(cipher);
    return NULL;
}

void cipher_free(Cipher *cipher) {
    if (cipher) openssl.EVP_CIPHER_CTX_free(cipher);
}

/* Each region has its own key and is only appended to. So a page's offset is a nonce that never comes again. */
static bool transform(Cipher *cipher, const Cells *in_file, size_t layer, size_t block, uint8_t *to,
                      const uint8_t *from) {
    uint64_t offset = grid_at(&in_file->pages, layer, block), tag = grid_at(&in_file->tags, layer, block);
    uint8_t nonce[NONCE_BYTES] = {0};
    int written;
    memcpy(nonce, &offset, sizeof offset);
    return openssl.EVP_CipherInit_ex(cipher, NULL, NULL, NULL, nonce, SAME_DIRECTION) > 0 &&
           openssl.EVP_CipherUpdate(cipher, NULL, &written, (const uint8_t *)&tag, sizeof tag) > 0 &&
           openssl.EVP_CipherUpdate(cipher, to, &written, from, in_file->page_bytes) > 0;
}

static bool finish(Cipher *cipher) {
    uint8_t nothing[TRAILER_BYTES];
    int written;
    return openssl.EVP_CipherFinal_ex(cipher, nothing, &written) > 0;
}

bool encrypt_cell(Cipher *cipher, const Stored *stored, size_t layer, size_t block, uint8_t *page, uint8_t *trailer) {
    const uint8_t *plain = (const uint8_t *)grid_at(&stored->memory, layer, block);
    size_t page_bytes = stored->cells.page_bytes;
    memset(page + page_bytes, 0, padded_bytes(page_bytes) - page_bytes);
    return transform(cipher, &stored->cells, layer, block, page, plain) && finish(cipher) &&
           openssl.EVP_CIPHER_CTX_ctrl(cipher, GET_TAG, TRAILER_BYTES, trailer) > 0;
}

static bool decrypt_cell(Cipher *cipher, const Stored *stored, size_t layer, size_t block, const Cells *arrived) {
    uint8_t *page = (uint8_t *)grid_at(&arrived->pages, layer, block);
    uint8_t *trailer = (uint8_t *)grid_at(&arrived->trailers, layer, block);
    return transform(cipher, &stored->cells, layer, block, page, page) &&
           openssl.EVP_CIPHER_CTX_ctrl(cipher, SET_TAG, TRAILER_BYTES, trailer) > 0 && finish(cipher);
}

bool decrypt_tile(const Stored *stored, Tile tile, Cells *arrived) {
    Cipher *cipher = cipher_new(stored->key, false);
    if (!cipher) return false;
    for (size_t layer = tile.layer; layer < tile.layer + tile.layers; layer++) {
        bool has_passed = false;
        for (size_t block = 0; block < tile.blocks; block++) {
            /* A load may name a block twice, and a page must not be decrypted twice. */
            bool is_repeated = block && arrived->pages.by_block[block] == arrived->pages.by_block[block - 1];
            if (!is_repeated) has_passed = arrived->intact[block] && decrypt_cell(cipher, stored, layer, block, arrived);
            if (!has_passed) arrived->intact[block] = false;
        }
    }
    cipher_free(cipher);
    arrived->are_checked = true;
    return true;
}
