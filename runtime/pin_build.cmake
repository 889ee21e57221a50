# llama-cpp-python's project includes this, so that one build gives libllama, libmtmd and llama-server.

function(ggufpress_add_server)
  # These only pass text and pictures to ggml, and compile much faster when they are not optimized.
  foreach(target llama-common cpp-httplib mtmd server-context llama-server-impl llama-ui)
    target_compile_options(${target} PRIVATE -O0)
  endforeach()
  foreach(target llama-common mtmd llama-server-impl llama-server)
    llama_cpp_python_install_target(${target})
  endforeach()
endfunction()

cmake_language(DEFER CALL ggufpress_add_server)
