# find_package(weftlink) gives the targets weftlink::weftlink and weftlink::static.

get_filename_component(_weftlink_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
if(NOT TARGET weftlink::weftlink)
    add_library(weftlink::weftlink SHARED IMPORTED)
    set_target_properties(weftlink::weftlink PROPERTIES
        IMPORTED_LOCATION "${_weftlink_prefix}/lib/libweftlink.so.0"
        IMPORTED_SONAME libweftlink.so.0
        INTERFACE_INCLUDE_DIRECTORIES "${_weftlink_prefix}/include")
    add_library(weftlink::static STATIC IMPORTED)
    set_target_properties(weftlink::static PROPERTIES
        IMPORTED_LOCATION "${_weftlink_prefix}/lib/libweftlink.a"
        INTERFACE_LINK_LIBRARIES "pthread;dl;m"
        INTERFACE_INCLUDE_DIRECTORIES "${_weftlink_prefix}/include")
endif()
unset(_weftlink_prefix)
