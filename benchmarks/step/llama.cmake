# Shortens the build of llama.cpp. ggml, which does the arithmetic, is optimised in full, and so are the parts of
# libllama that run in every decoding pass. The rest loads models and builds graphs, which are reused.
function(optimise_only_decoding)
    target_compile_options(llama PRIVATE -O0)
    set(decoding llama-batch.cpp llama-context.cpp llama-graph.cpp llama-kv-cache.cpp)
    list(TRANSFORM decoding PREPEND "${CMAKE_SOURCE_DIR}/src/")
    set_source_files_properties(${decoding} TARGET_DIRECTORY llama PROPERTIES COMPILE_OPTIONS -O3)
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL optimise_only_decoding)
